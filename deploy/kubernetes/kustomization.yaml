apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: dask-sbc
resources: [namespace.yaml, data.yaml, scheduler.yaml, workers.yaml, nightly.yaml]
images:
  # Where you pushed the image that deploy/Dockerfile builds.
  - {name: dask-sbc, newName: registry.invalid/dask-sbc, newTag: 0.1.0}
