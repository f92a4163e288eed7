"""Working together across processes: rings of collectives, and the exchange of gradients."""
