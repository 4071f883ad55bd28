"""Runs plans on one device. It decides nothing."""
