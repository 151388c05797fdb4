"""The HTML report of run folders. It is private: `pbbackend report` is its interface."""
