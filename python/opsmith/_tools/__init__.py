"""The tools that are built on the harness: inspect, profile, tune, report and the templates."""
