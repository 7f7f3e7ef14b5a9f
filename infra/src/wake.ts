import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import {
  Duration,
  Tokenization,
  Validations,
  aws_events as events,
  aws_events_targets as targets,
  aws_iam as iam,
  aws_lambda as lambda,
  type aws_logs as logs,
} from 'aws-cdk-lib';
import { Construct } from 'constructs';
import { wakeStatements, type Resources } from './access';
import { servicePath } from './cluster';

/** Starts the first task within a minute, so that no producer needs the right to. */
export class Wake extends Construct {
  constructor(
    scope: Construct,
    id: string,
    resources: Resources,
    logGroup: logs.ILogGroup,
    minTasks: number,
  ) {
    super(scope, id);
    // Lambda's default role may write to every log group.
    const role = new iam.Role(this, 'Role', { assumedBy: new iam.ServicePrincipal('lambda.amazonaws.com') });
    logGroup.grantWrite(role);

    const wake = new lambda.Function(this, 'Function', {
      description: 'Starts a drainer task when jobs wait and none runs',
      runtime: lambda.Runtime.PYTHON_3_14,
      architecture: lambda.Architecture.ARM_64,
      // Inline, so that the template needs no asset bucket.
      code: lambda.Code.fromInline(readFileSync(join(__dirname, '../wake/index.py'), 'utf8')),
      handler: 'index.handler',
      memorySize: 256,
      timeout: Duration.seconds(30),
      role,
      initialPolicy: wakeStatements(resources),
      environment: {
        QUEUE_URL: resources.queue.queueUrl,
        ...(resources.urgentQueue && { URGENT_QUEUE_URL: resources.urgentQueue.queueUrl }),
        QUEUE_NAME: resources.queue.queueName,
        ...(resources.budget && { BUDGET: resources.budget }),
        TABLE: resources.table.tableName,
        SERVICE: servicePath(resources),
        MIN_TASKS: Tokenization.stringifyNumber(minTasks),
      },
      logGroup,
      // Lambda's own lines, three a minute, would bury the workers'.
      loggingFormat: lambda.LoggingFormat.JSON,
      systemLogLevelV2: lambda.SystemLogLevel.WARN,
    });
    Validations.of(wake).acknowledge({
      id: 'AwsSolutions-L1',
      reason: 'Pinned, so that upgrading CDK changes no runtime. Lambda supports this one until mid-2029.',
    });
    new events.Rule(this, 'Schedule', {
      schedule: events.Schedule.rate(Duration.minutes(1)),
      targets: [new targets.LambdaFunction(wake)],
    });
  }
}
