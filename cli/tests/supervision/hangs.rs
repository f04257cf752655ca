//! The verdict on a hang, and the slow rank.
