"""The GPU kit: what packs it, and what runs inside it. See docs/development/gpu-kit.md."""
