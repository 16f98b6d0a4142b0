//! A set of pages, with one bit for each up to the last in it.

use crate::tree::page::address::PageNo;

#[derive(Default)]
pub struct PageSet {
    words: Vec<u64>,
}

impl PageSet {
    fn word_and_mask(page: PageNo) -> (usize, u64) {
        ((page.0 / u64::BITS) as usize, 1 << (page.0 % u64::BITS))
    }

    pub fn contains(&self, page: PageNo) -> bool {
        let (word, mask) = Self::word_and_mask(page);
        self.words.get(word).is_some_and(|word| word & mask != 0)
    }

    pub fn insert(&mut self, page: PageNo) {
        let (word, mask) = Self::word_and_mask(page);
        if word >= self.words.len() {
            self.words.resize(word + 1, 0);
        }
        self.words[word] |= mask;
    }
}
