"""Small parts that every layer uses: errors, logging, settings, threads and the libraries' private names."""
