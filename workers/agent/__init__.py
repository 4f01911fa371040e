"""The daemon on a desktop: it lends each idle device, and reports to the head."""
