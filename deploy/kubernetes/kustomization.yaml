# docs/operating.md has the steps. The secret is not here, so that it is never committed.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [deployment.yaml, service.yaml, disruption-budget.yaml]

images:
  - name: rsm-stream
    newName: registry.example.com/rsm-stream
    newTag: 0.1.0

# Any setting of docs/settings.md. A change here restarts the workers, one at a time.
configMapGenerator:
  - name: rsm-stream
    literals:
      - RSM_KAFKA=kafka:9092
      - RSM_GRAPH=shop
