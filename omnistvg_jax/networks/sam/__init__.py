"""SAM 2.1 (Ravi et al. 2024), which segments prompted objects through a video. It is frozen."""
