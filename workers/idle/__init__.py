"""Whether a device may be lent, as pure functions of the sensors' readings."""
