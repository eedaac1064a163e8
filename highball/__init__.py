"""Highball trains language models on machines joined by slow, unreliable links.

The public interface is the command line. Every submodule is internal and may change.
"""

__version__ = "0.1.0"
