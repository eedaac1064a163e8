"""Moving tensors between ranks: rendezvous, groups and codecs."""
