"""The engine for one stage, and what all engines share: their options, scheduling and start-up."""
