apiVersion: 1
providers:
  - name: moesaic
    type: file
    options: {path: /etc/dashboards}
