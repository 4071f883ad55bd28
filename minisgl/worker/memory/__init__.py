"""The device's memory: how it is planned, laid out and given back."""
