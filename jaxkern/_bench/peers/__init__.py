"""Other libraries' versions of the workloads. A library is imported only when it is timed."""
