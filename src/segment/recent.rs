//! A map that forgets what has not been used for long.

use std::collections::HashMap;
use std::hash::Hash;

/// Once the newer half of the budget is spent, the older half is dropped whole.
#[derive(Debug)]
pub struct Recent<K, V> {
    newer: HashMap<K, (V, usize)>,
    older: HashMap<K, (V, usize)>,
    newer_bytes: usize,
    budget: usize,
}

impl<K: Eq + Hash, V> Recent<K, V> {
    pub fn new(budget: usize) -> Self {
        Recent { newer: HashMap::new(), older: HashMap::new(), newer_bytes: 0, budget }
    }

    pub fn take(&mut self, key: &K) -> Option<V> {
        let newer = self.newer.remove(key).inspect(|(_, bytes)| self.newer_bytes -= bytes);
        newer.or_else(|| self.older.remove(key)).map(|(value, _)| value)
    }

    /// `bytes` is what the value holds on the heap.
    pub fn put(&mut self, key: K, value: V, bytes: usize) {
        self.take(&key);
        if 2 * self.newer_bytes > self.budget {
            (self.older, self.newer_bytes) = (std::mem::take(&mut self.newer), 0);
        }
        let bytes = bytes + 2 * size_of::<(K, V)>();
        self.newer.insert(key, (value, bytes));
        self.newer_bytes += bytes;
    }
}
