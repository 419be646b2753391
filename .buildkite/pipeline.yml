# An example. Agents need rocmimg, Docker, a registry login and ROCMIMG_REGISTRY.
# rocmimg keeps to each agent's CPU quota and to the GPUs that its visibility variables leave.
steps:
  - label: Fan out the builds
    command: rocmimg matrix --all --push --format buildkite | buildkite-agent pipeline upload

  - wait

  - label: vime on its GPUs
    agents:
      queue: amd_gfx950
    timeout_in_minutes: 180
    commands:
      - rocmimg pull vime
      - rocmimg verify "$${ROCMIMG_REGISTRY}/vime:gfx950" --gpu --junit checks.xml
      - rocmimg run "$${ROCMIMG_REGISTRY}/vime:gfx950" --smoke
    artifact_paths: checks.xml
