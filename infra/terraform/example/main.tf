# Two queues that share one vendor's limit. The second is a queue that the account already has.

terraform {
  required_providers {
    aws = {
      source = "hashicorp/aws"
    }
  }
}

variable "image" {
  description = "The drainer's image in ECR, built for x86-64."
  type        = string
}

variable "token_arn" {
  description = "The secret that holds the API's token."
  type        = string
}

locals {
  base_url = "https://api.example.com/v1"
  rate     = "10/s"
  headers  = { Authorization = "Bearer $${API_TOKEN}" }
}

module "nightly" {
  source = "./.."

  name       = "crm-nightly"
  image      = var.image
  base_url   = local.base_url
  rate       = local.rate
  headers    = local.headers
  secret_arn = var.token_arn
  budget     = "crm"
  max_tasks  = 4
  flags      = ["--timeout=30s", "--dead-on=400:/error=no such user"]

  results_retention_days = 90
}

module "events" {
  source = "./.."

  name           = "crm-events"
  image          = var.image
  base_url       = local.base_url
  rate           = local.rate
  headers        = local.headers
  secret_arn     = var.token_arn
  existing_table = module.nightly.table_name
  budget         = module.nightly.budget_name
  existing_queue = "contact-events"
  existing_dlq   = "contact-events-dead"
  urgent_queue   = true
}

output "nightly_queue_url" {
  value = module.nightly.queue_url
}

output "events_queue_tags" {
  description = "Add these to the tags of the queue contact-events."
  value       = module.events.queue_tags
}
