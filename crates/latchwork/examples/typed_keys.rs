//! Writes random typed keys, each with a description of itself, and reads them back in order.
//!
//! Run it with `cargo run --example typed_keys DIRECTORY [SEED]`. Python reads the table `keys` there with `keys="tuple"` and
//! `values="json"`, as its tests do. It needs the features `serde` and `uuid`.

use latchwork::Db;
use latchwork::typed::Json;
use uuid::Uuid;

type Key = (String, i128, Vec<u8>, f64, (Option<u64>, bool), Uuid);
/// The same, with the float's bits and the UUID's number.
type Description = (String, i128, Vec<u8>, u64, (Option<u64>, bool), u128);

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let db = Db::open(arguments.next().ok_or("give a directory")?)?;
    let mut rng = fastrand::Rng::with_seed(arguments.next().map_or(Ok(0), |seed| seed.parse())?);
    let table = db.table("keys")?.typed::<Key, Json<Description>>();
    db.transact(|tx| {
        (0..2000).try_for_each(|_| {
            let text = String::from_iter((0..rng.u8(..3)).map(|_| ['\0', 'a', 'é'][rng.usize(..3)]));
            let bytes = Vec::from_iter((0..rng.u8(..3)).map(|_| rng.u8(..2).wrapping_neg()));
            let (number, float) =
                (rng.i128(..) >> rng.u32(..128), (rng.f64() - 0.5) * 2f64.powi(rng.i32(-999..999)));
            let (pair, id) = ((rng.bool().then(|| u64::MAX >> rng.u32(..64)), rng.bool()), rng.u128(..));
            let key = (&text, number, &bytes, float, pair, Uuid::from_u128(id));
            table.put_in(tx, key, &(text.clone(), number, bytes.clone(), float.to_bits(), pair, id))
        })
    })?;
    let keys = table.iter().map(|entry| entry.map(|(key, _)| key)).collect::<latchwork::Result<Vec<_>>>()?;
    assert!(keys.is_sorted());
    println!("{} keys, from {:?}", keys.len(), keys[0]);
    Ok(())
}
