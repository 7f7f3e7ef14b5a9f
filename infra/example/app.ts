import { join } from 'node:path';
import {
  App,
  CfnOutput,
  Stack,
  Validations,
  aws_ecr_assets as assets,
  aws_ecs as ecs,
  aws_secretsmanager as secretsmanager,
} from 'aws-cdk-lib';
import { AwsSolutionsChecks } from 'cdk-nag';
import { Drainer } from '../src';

const app = new App();
const stack = new Stack(app, 'CrmSync');
const token = secretsmanager.Secret.fromSecretNameV2(stack, 'Token', 'crm/api-token');

const drainer = new Drainer(stack, 'Drainer', {
  image: ecs.ContainerImage.fromAsset(join(__dirname, '../..'), { platform: assets.Platform.LINUX_ARM64 }),
  architecture: ecs.CpuArchitecture.ARM64,
  queueName: 'crm-sync',
  baseUrl: 'https://api.example.com/v1',
  rate: '10/s',
  environment: { DRAINER_HEADER: 'Authorization: Bearer ${API_TOKEN}' },
  secrets: { API_TOKEN: ecs.Secret.fromSecretsManager(token) },
});

new CfnOutput(stack, 'Next', { value: `drainer enqueue jobs.jsonl --queue ${drainer.queue.queueName}` });
Validations.of(app).addPlugins(new AwsSolutionsChecks(app));
