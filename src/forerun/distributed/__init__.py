"""Communication among ranks: collectives, heartbeats, sharding and the exchange of gradients."""
