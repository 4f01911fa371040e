"""One module for each source of readings. Sensors report; the policy judges."""
