apiVersion: v2
name: smtp-pacer
description: An SMTP relay that sends at the highest rate that a provider's quota allows
type: application
version: 0.2.0
appVersion: 0.2.0
