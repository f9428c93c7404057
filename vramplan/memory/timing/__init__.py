"""The physics of time: arithmetic, memory traffic, launches and communication, as named terms."""
