//! How Macs are cabled together, and the addresses and hostfile that follow from it.
