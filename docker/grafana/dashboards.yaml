apiVersion: 1
providers:
  - name: tensorserve
    type: file
    options: { path: /etc/grafana/dashboards }
