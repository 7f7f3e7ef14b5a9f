import { Aws, aws_cloudwatch as cloudwatch } from 'aws-cdk-lib';
import { MINUTE } from './metrics';

export interface Line {
  readonly metric: cloudwatch.Metric;
  /** Draw its sum as a count for each second. */
  readonly perSecond?: boolean;
}

export interface GraphProps {
  readonly title: string;
  readonly lines: readonly (cloudwatch.Metric | Line)[];
  readonly stacked?: boolean;
}

/** CDK's own graph repeats every field for each line, which makes the template hard to read. */
export class Graph extends cloudwatch.ConcreteWidget {
  constructor(private readonly props: GraphProps) {
    super(8, 6);
  }

  toJson(): object[] {
    const { title, stacked } = this.props;
    const lines = this.props.lines.map((line): Line => ('metric' in line ? line : { metric: line }));
    const stat = lines[0]?.metric.statistic;
    const metrics = lines.map((line, index) => row(line, lines[index - 1], stat));
    const rates = lines.flatMap(({ metric, perSecond }) =>
      perSecond ? [[{ label: metric.label, expression: `${idOf(metric)} / PERIOD(${idOf(metric)})` }]] : [],
    );
    const properties = {
      title,
      region: Aws.REGION,
      period: MINUTE.toSeconds(),
      stat,
      stacked,
      metrics: [...metrics, ...rates],
      yAxis: { left: { min: 0 } },
    };
    // With no place given, CloudWatch puts each in the next free one.
    return [{ type: 'metric', width: this.width, properties }];
  }
}

function row({ metric, perSecond }: Line, above: Line | undefined, usualStat: string | undefined): unknown[] {
  const cellsAbove = above ? cells(above.metric) : [];
  // To CloudWatch, a dot is the same as the cell above.
  const shortened = cells(metric).map((cell, index) => (cell === cellsAbove[index] ? '.' : cell));
  const options = {
    ...(perSecond ? { id: idOf(metric), visible: false } : metric.label && { label: metric.label }),
    ...(metric.statistic !== usualStat && { stat: metric.statistic }),
  };
  return Object.keys(options).length > 0 ? [...shortened, options] : shortened;
}

function cells({ namespace, metricName, dimensions = {} }: cloudwatch.Metric): unknown[] {
  return [namespace, metricName, ...Object.entries<unknown>(dimensions).flat()];
}

function idOf(metric: cloudwatch.Metric): string {
  return metric.metricName.toLowerCase();
}
