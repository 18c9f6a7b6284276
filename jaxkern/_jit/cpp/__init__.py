"""Parses users' C++, finds what a function needs of it, and edits it."""
