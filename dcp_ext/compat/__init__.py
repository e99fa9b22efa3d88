"""All that dcp_ext assumes of torch beyond its public interface."""
