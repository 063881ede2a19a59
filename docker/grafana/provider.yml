apiVersion: 1

providers:
  - name: triton-ssd
    type: file
    options:
      path: /dashboards
