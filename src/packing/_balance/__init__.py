"""Equal work: costs, partitions and data-parallel schedules."""
