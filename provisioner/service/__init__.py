"""The running service: reads the world, has it planned for, acts, and tells what it sees."""
