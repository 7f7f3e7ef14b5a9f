import { writeFile } from 'node:fs/promises';
import { TEMPLATE_PATH, render } from './render';

void render().then((text) => writeFile(TEMPLATE_PATH, text));
