"""The host's part of a call: layouts, capacities and packed feeds."""
