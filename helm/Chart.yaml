apiVersion: v2
name: moesaic
description: Serves a language model as a KubeRay RayService
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.28.0-0"
