//! Insertion and removal. Each goes down once, and readies a node before it enters it, so the tree
//! is whole wherever an allocation fails.

use super::node::{DEPTH, FULL, HALF, Node, Side, too_deep};
use super::{Head, Key, Map};
use crate::{Pool, Result, Source, Stored};

impl<K: Key, V: Stored> Map<K, V> {
    /// Gives a key a value, and gives the value that it had.
    pub fn insert(self, pool: &mut Pool, key: &K::Query, value: V) -> Result<Option<V>> {
        if let Some(place) = self.get_mut(pool, key)? {
            return Ok(Some(std::mem::replace(place, value)));
        }
        let stored = K::store(key, pool)?;
        let mut leaf = self.leaf_with_room(pool, key).inspect_err(|_| _ = stored.release(pool))?;
        let index = leaf.search(pool, key)?.unwrap_or_else(|index| index);
        leaf.insert(pool, index, (stored, value), (Side::After, 0))?;
        pool.get_mut(self.0).map(|head| head.len = head.len.wrapping_add(1)).map(|()| None)
    }

    fn leaf_with_room(self, pool: &mut Pool, key: &K::Query) -> Result<Node<K, V>> {
        let mut node = match pool.read(self.0)?.top {
            0 => Node::new(pool, true)?,
            top => Node::read(pool, top)?,
        };
        if node.len == FULL {
            let mut top = Node::new(pool, false)?;
            top.set_child(pool, 0, node.at)?;
            split(pool, &mut top, 0).inspect_err(|_| _ = pool.0.free(top.at))?;
            node = top;
        }
        pool.get_mut(self.0)?.top = node.at;
        for _ in 0..2 * DEPTH {
            if node.is_leaf {
                return Ok(node);
            }
            let index = node.search(pool, key)?.unwrap_or_else(|index| index);
            match child(pool, node, index)? {
                full if full.len == FULL => split(pool, &mut node, index)?,
                roomy => node = roomy,
            }
        }
        Err(too_deep())
    }

    /// Takes a key out, and gives its value. This allocates nothing.
    pub fn remove(self, pool: &mut Pool, key: &K::Query) -> Result<Option<V>> {
        if self.find(pool, key)?.is_none() {
            return Ok(None);
        }
        let Head { top, len } = pool.read(self.0)?;
        let (key, value) = take::<K, V>(pool, Node::read(pool, top)?, Some(key))?;
        let mut head = Head { top, len: len.wrapping_sub(1) };
        let node = Node::<K, V>::read(pool, top)?;
        if node.len == 0 {
            head.top = node.child(pool, 0)?;
            pool.0.free(top)?;
        }
        *pool.get_mut(self.0)? = head;
        key.release(pool).map(|()| Some(value))
    }

    /// Gives its bytes back, with its keys'. What its values refer to stays.
    pub fn free(self, pool: &mut Pool) -> Result<()> {
        let mut nodes = vec![pool.read(self.0)?.top];
        pool.free(self.0)?;
        while let Some(at) = nodes.pop() {
            if at != 0 {
                let node = Node::<K, V>::read(pool, at)?;
                for index in 0..=node.len {
                    nodes.push(node.child(pool, index)?);
                }
                (0..node.len).try_for_each(|index| node.entry(pool, index)?.0.release(pool))?;
                pool.0.free(at)?;
            }
        }
        Ok(())
    }
}

fn child<K: Key, V: Stored>(pool: &Pool, parent: Node<K, V>, index: usize) -> Result<Node<K, V>> {
    Node::read(pool, parent.child(pool, index)?)
}

/// Makes two of a full child, and takes its middle entry up.
fn split<K: Key, V: Stored>(pool: &mut Pool, parent: &mut Node<K, V>, index: usize) -> Result<()> {
    let mut left = child(pool, *parent, index)?;
    let mut right = Node::new(pool, left.is_leaf)?;
    right.append(pool, &mut left, HALF + 1)?;
    let (middle, first) = left.remove(pool, HALF, Side::After)?;
    right.set_child(pool, 0, first)?;
    parent.insert(pool, index, middle, (Side::After, right.at))
}

/// Takes the entry of a key out of a subtree; with no key, its last entry.
fn take<K: Key, V: Stored>(
    pool: &mut Pool,
    mut node: Node<K, V>,
    mut key: Option<&K::Query>,
) -> Result<(K, V)> {
    // An entry above the leaves gives its place to the one before it, which is in a leaf.
    let mut vacancy = None::<(Node<K, V>, usize)>;
    for _ in 0..2 * DEPTH {
        let place = key.map_or(Ok(Err(node.len)), |key| node.search(pool, key))?;
        let index = place.unwrap_or_else(|index| index);
        if node.is_leaf {
            let index = place.unwrap_or(node.len.wrapping_sub(1));
            let (entry, _) = node.remove(pool, index, Side::After)?;
            return vacancy.map_or(Ok(entry), |(node, index)| node.replace(pool, index, entry));
        }
        let below = child(pool, node, index)?;
        if below.len <= HALF {
            fatten(pool, &mut node, index)?;
            continue;
        }
        if place.is_ok() {
            (vacancy, key) = (Some((node, index)), None);
        }
        node = below;
    }
    Err(too_deep())
}

/// Gives a child an entry to spare: one of a neighbour's, or all.
fn fatten<K: Key, V: Stored>(pool: &mut Pool, parent: &mut Node<K, V>, index: usize) -> Result<()> {
    let between = index.min(parent.len.saturating_sub(1));
    let (mut left, mut right) =
        (child(pool, *parent, between)?, child(pool, *parent, between + 1)?);
    if left.len > HALF {
        let (entry, subtree) = left.remove(pool, left.len - 1, Side::After)?;
        let entry = parent.replace(pool, between, entry)?;
        right.insert(pool, 0, entry, (Side::Before, subtree))
    } else if right.len > HALF {
        let (entry, subtree) = right.remove(pool, 0, Side::Before)?;
        let entry = parent.replace(pool, between, entry)?;
        left.insert(pool, left.len, entry, (Side::After, subtree))
    } else {
        let (entry, _) = parent.remove(pool, between, Side::After)?;
        left.insert(pool, left.len, entry, (Side::After, right.child(pool, 0)?))?;
        left.append(pool, &mut right, 0)?;
        pool.0.free(right.at)
    }
}
