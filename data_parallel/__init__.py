"""How replicas agree. `factory.py` lists the modes, and `data_parallel.py` runs one update of any of them."""
