"""The device's part of speculation: drafting, accepted lengths, and rolling back recurrent states."""
