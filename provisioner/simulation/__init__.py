"""A seeded model of queue, negotiator, backends and pilots, which drives the real planner. Internal."""
