// SPDX-License-Identifier: GPL-2.0

//! Which request a completion is for.

#[derive(Clone, Copy)]
pub(super) enum Tag {
    /// An unsignalled request of an operation's chain. It completes only if it fails.
    Inner(usize),
    /// The end of an operation's chain.
    Last(usize),
    /// An entry of the receive ring.
    Receive(usize),
}

impl Tag {
    const KINDS: usize = 3;

    /// How many numbers the tags with an index below `indices` take.
    pub(super) fn count(indices: usize) -> usize {
        indices * Self::KINDS
    }
}

impl From<Tag> for usize {
    fn from(tag: Tag) -> Self {
        match tag {
            Tag::Inner(index) => index * Tag::KINDS,
            Tag::Last(index) => index * Tag::KINDS + 1,
            Tag::Receive(index) => index * Tag::KINDS + 2,
        }
    }
}

impl From<usize> for Tag {
    fn from(number: usize) -> Self {
        let index = number / Self::KINDS;
        match number % Self::KINDS {
            0 => Self::Inner(index),
            1 => Self::Last(index),
            _ => Self::Receive(index),
        }
    }
}
