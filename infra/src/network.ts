import { Validations, aws_ec2 as ec2 } from 'aws-cdk-lib';
import type { Construct } from 'constructs';

/** Tasks reach out through public addresses, because a NAT gateway is billed even when none runs. */
export function createVpc(scope: Construct): ec2.Vpc {
  const vpc = new ec2.Vpc(scope, 'Vpc', {
    maxAzs: 2,
    natGateways: 0,
    subnetConfiguration: [{ name: 'Public', subnetType: ec2.SubnetType.PUBLIC, mapPublicIpOnLaunch: false }],
  });
  Validations.of(vpc).acknowledge({
    id: 'AwsSolutions-VPC7',
    reason: 'Only the workers run here, and they accept no connection. Bring your own VPC for flow logs.',
  });
  return vpc;
}
