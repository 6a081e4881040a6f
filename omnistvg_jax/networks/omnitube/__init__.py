"""OmniTube (Yao et al., OmniSTVG, section 4)."""
