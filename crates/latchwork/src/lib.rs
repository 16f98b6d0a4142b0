//! An embedded, transactional, ordered key-value store for many processes.
