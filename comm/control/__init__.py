"""How the ranks of a job find each other: addresses, the store, the rendezvous and the topology."""
