//! A map whose entries each belong to a group, and can be listed by group.

use std::collections::{BTreeMap, HashMap};

pub struct Index<T> {
    groups: HashMap<String, BTreeMap<String, T>>,
    group_of: HashMap<String, String>,
}

impl<T> Default for Index<T> {
    fn default() -> Self {
        Self { groups: HashMap::new(), group_of: HashMap::new() }
    }
}

impl<T: PartialEq> Index<T> {
    /// Sets or removes the group and value of `key`. Returns the groups that have changed.
    pub fn set(&mut self, key: &str, entry: Option<(String, T)>) -> Vec<String> {
        let earlier = self.remove(key);
        let mut changed: Vec<String> = earlier.iter().chain(&entry).map(|(group, _)| group.clone()).collect();
        if earlier == entry {
            changed.clear();
        }
        changed.dedup();
        if let Some((group, value)) = entry {
            self.group_of.insert(key.to_owned(), group.clone());
            self.groups.entry(group).or_default().insert(key.to_owned(), value);
        }
        changed
    }

    /// In the order of their keys.
    pub fn group(&self, group: &str) -> impl Iterator<Item = &T> + use<'_, T> {
        self.groups.get(group).into_iter().flat_map(BTreeMap::values)
    }

    /// Every value with its group, in no order.
    pub fn entries(&self) -> impl Iterator<Item = (&str, &T)> {
        self.groups.iter().flat_map(|(group, values)| values.values().map(move |value| (group.as_str(), value)))
    }

    fn remove(&mut self, key: &str) -> Option<(String, T)> {
        let group = self.group_of.remove(key)?;
        let members = self.groups.get_mut(&group)?;
        let value = members.remove(key)?;
        if members.is_empty() {
            self.groups.remove(&group);
        }
        Some((group, value))
    }
}
