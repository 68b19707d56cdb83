//! A map of things that are slow to make.

use std::hash::Hash;
use std::num::NonZeroUsize;
use std::sync::Mutex;

use lru::LruCache;
use warploom_core::Result;

use crate::lock;

/// A least-recently-used cache that threads share. Its values are cloned on the way out, so they are usually `Arc`s.
pub struct Cache<K, V>(Mutex<LruCache<K, V>>);

impl<K: Clone + Eq + Hash, V: Clone> Cache<K, V> {
    /// An empty cache for up to `capacity` values.
    pub fn new(capacity: usize) -> Self {
        Self(Mutex::new(LruCache::new(NonZeroUsize::new(capacity).unwrap_or(NonZeroUsize::MIN))))
    }

    /// An empty cache that forgets nothing, for values that could not be freed anyway.
    pub(crate) fn unbounded() -> Self {
        Self(Mutex::new(LruCache::unbounded()))
    }

    /// The value for `key`, which is made if it is missing. Failures are not kept.
    ///
    /// No lock is held meanwhile, so a compilation stalls nobody else. Of two threads that race to make a
    /// value, both get the first.
    pub fn get_or_make(&self, key: &K, make: impl FnOnce() -> Result<V>) -> Result<V> {
        if let Some(value) = lock(&self.0).get(key) {
            return Ok(value.clone());
        }
        let value = make()?;
        Ok(lock(&self.0).get_or_insert(key.clone(), || value).clone())
    }

    /// Gives `key` the `value`, in place of any other.
    pub fn insert(&self, key: K, value: V) {
        lock(&self.0).put(key, value);
    }

    /// Forgets every value.
    pub fn clear(&self) {
        lock(&self.0).clear();
    }
}

#[cfg(test)]
mod tests {
    use warploom_core::error;

    use super::*;

    #[test]
    fn the_value_unused_for_longest_is_made_again_and_failures_are_not_kept() {
        let cache = Cache::new(2);
        let get = |key, fresh| cache.get_or_make(&key, || Ok(fresh)).unwrap();
        assert!(cache.get_or_make(&'a', || Err(error!(Device, "busy"))).is_err());
        assert_eq!(
            [get('a', 1), get('b', 2), get('a', 3), get('c', 4), get('a', 5), get('b', 6)],
            [1, 2, 1, 4, 1, 6]
        );
    }
}
