"""Certificates, systemd units and the tools that put them in place."""
