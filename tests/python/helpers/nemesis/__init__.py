"""Seeded faults against real daemons, etcd and trainers. docs/contributing.md describes it."""
