import { Stack, Validations, aws_ecs as ecs, type aws_ec2 as ec2 } from 'aws-cdk-lib';
import type { Construct } from 'constructs';

/**
 * The service has the cluster to itself, so its name can be fixed. The queue's tags and the task's
 * role need that name, and asking the service for it would be a circular dependency.
 */
export const SERVICE_NAME = 'drainer';

export function createCluster(scope: Construct, vpc: ec2.IVpc): ecs.Cluster {
  const cluster = new ecs.Cluster(scope, 'Cluster', { vpc });
  // CDK would use a separate association, which CloudFormation may try to delete before the service.
  (cluster.node.defaultChild as ecs.CfnCluster).capacityProviders = ['FARGATE', 'FARGATE_SPOT'];
  Validations.of(cluster).acknowledge({
    id: 'AwsSolutions-ECS4',
    reason: 'Container Insights is billed by the metric, and the workers report their own tasks and slots.',
  });
  return cluster;
}

/** `CLUSTER/NAME`, as `--service` takes it. */
export function servicePath(cluster: ecs.ICluster): string {
  return `${cluster.clusterName}/${SERVICE_NAME}`;
}

export function serviceArn(cluster: ecs.ICluster): string {
  return Stack.of(cluster).formatArn({
    service: 'ecs',
    resource: 'service',
    resourceName: servicePath(cluster),
  });
}

export function anyTaskArn(cluster: ecs.ICluster): string {
  return Stack.of(cluster).formatArn({
    service: 'ecs',
    resource: 'task',
    resourceName: `${cluster.clusterName}/*`,
  });
}
