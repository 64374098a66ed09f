// The page's state is `visit`, and only this script changes it. Each action changes it and calls
// `draw`. The server's replies belong to one file or one question, so none can undo an action.

const $ = (selector) => element.querySelector(selector); // Gradio gives us `element`
const [zone, form] = [$('#drop-zone'), $('form')];
const STORED = 'hopmm-visit-1';

const blankVisit = () => ({
  files: [], // {id, name, camera, time}, and once uploaded {token, thumbnail}
  removed: [], // files whose camera and time come back if they are dropped again
  isExample: false,
  turns: [], // {subject, question, answer}, and the HTML of its `frames` and `reply`
  waiting: [], // the questions that have no answer yet, in order
  panels: '',
  errors: [],
  stop: new AbortController(), // ends its requests
});
let visit = blankVisit();
let uploading = Promise.resolve(); // one at a time, so that files keep their order
let sending; // the upload under way, which `draw` ends once its file is not wanted
let answering = Promise.resolve();

// A question follows up the turns that have its subject.
const subjectOf = (files) => JSON.stringify(files.map(({ id, camera, time }) => [id, camera, time]));

function addFiles(dropped, isExample = false) {
  const kept = isExample || visit.isExample ? [] : visit.files;
  const [count, limit] = [kept.length + dropped.length, zone.dataset.maxFrames];
  visit.errors = count > limit ? [`${count} frames, and the limit is ${limit}; none was added`] : [];
  if (dropped.length && count <= limit) {
    Object.assign(visit, { files: [...kept], isExample });
    for (const content of dropped) {
      const file = { id: Math.random(), name: content.name, camera: '', time: '' };
      visit.files.push(file);
      uploading = uploading.then(() => upload(file, content));
    }
  }
  draw();
}

async function upload(file, content) {
  const isWanted = () => visit.files.includes(file) || visit.waiting.some((asked) => asked.files.includes(file));
  const query = new URLSearchParams({ name: file.name });
  for (const other of visit.files.slice(0, Math.max(visit.files.indexOf(file), 0))) query.append('beside', other.name);
  try {
    if (!isWanted()) return;
    if (content.size > zone.dataset.maxMb * 1e6) throw Error(`it is over the limit of ${zone.dataset.maxMb} MB`);
    sending = { isWanted, stop: new AbortController() };
    const bytes = await content.arrayBuffer();
    const reply = await post(`page/upload?${query}`, 'application/octet-stream', bytes, sending.stop.signal);
    Object.assign(file, await reply.json());
    const earlier = visit.removed.findLast(({ name, thumbnail }) => name == file.name && thumbnail == file.thumbnail);
    for (const label of ['camera', 'time']) file[label] ||= earlier?.[label] ?? '';
  } catch (error) {
    const cause = causeOf(error);
    if (isWanted()) visit.errors.push(cause.includes(file.name) ? cause : `${file.name}: ${cause}`);
    visit.files = visit.files.filter((each) => each != file);
  }
  draw();
}

function removeFiles(isRemoved) {
  visit.removed.push(...visit.files.filter((file) => isRemoved(file) && (file.camera || file.time)));
  visit.files = visit.files.filter((file) => !isRemoved(file));
  draw();
}

// A question is about the files that are in view when it is asked, whatever changes while it waits.
function ask(question, choices) {
  visit.errors = question.trim() ? [] : ['type a question first'];
  if (question.trim()) {
    const typed = { question: question.trim(), choices, fields: form.fields.value };
    const asked = { typed, files: [...visit.files], inView: [...visit.turns], stop: visit.stop };
    visit.waiting.push(asked);
    const asTheyWere = uploading.then(() => asked.files.map((file) => ({ ...file })));
    answering = Promise.all([asTheyWere, answering]).then(([files]) => answer(asked, files));
  }
  draw();
}

async function answer(asked, files) {
  const { typed, inView, stop } = asked;
  const subject = subjectOf(files);
  const history = visit.turns.filter((turn) => turn.subject == subject).map((turn) => [turn.question, turn.answer]);
  let isAnswered = false;
  try {
    const lost = files.find((file) => !file.token);
    if (lost) throw Error(`${lost.name} was not added`);
    const body = JSON.stringify({ ...typed, files: files.map(({ thumbnail, ...file }) => file), history });
    for await (const part of linesOf(await post('page/ask', 'application/json', body, stop.signal))) {
      if (part.expired) removeFiles((file) => part.expired.includes(file.token));
      if (part.error) throw Error(part.error);
      if (part.panels) {
        visit.panels = part.panels;
        return;
      }
      visit.turns = visit.turns.filter((turn) => turn.subject == subject || !inView.includes(turn));
      visit.turns.push({ ...part, subject, question: typed.question });
      visit.waiting = visit.waiting.filter((each) => each != asked);
      [visit.panels, isAnswered] = ['<p class="note">Drawing&hellip;</p>', true];
      draw();
    }
    throw TypeError('the reply broke off');
  } catch (error) {
    if (stop.signal.aborted) return;
    visit.errors.push(`${isAnswered ? 'No pictures for' : 'No answer to'} “${typed.question}”: ${causeOf(error)}`);
    if (isAnswered) visit.panels = '';
    else if (!form.question.value) [form.question.value, form.choices.value] = [typed.question, typed.choices];
  } finally {
    visit.waiting = visit.waiting.filter((each) => each != asked);
    draw();
  }
}

function startAgain(kept = {}) {
  visit.stop.abort();
  visit = { ...blankVisit(), ...kept };
  draw();
}

// The server

async function post(path, type, body, signal) {
  const response = await fetch(path, { method: 'POST', headers: { 'Content-Type': type }, body, signal });
  if (response.ok) return response;
  if (response.status == 401) location.reload(); // a restarted server asks for the key again
  const refusal = await response.json().catch(() => null);
  throw refusal?.error ? Error(refusal.error.message) : TypeError('a proxy answered');
}

async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let read, rest = ''; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split('\n');
    rest = lines.pop();
    yield* lines.map((line) => JSON.parse(line));
  }
}

function causeOf(error) {
  if (!(error instanceof TypeError)) return error.message; // which is how fetch reports no connection
  if ($('#offline').hidden) reconnect();
  return 'the server could not be reached; try again';
}

async function reconnect() {
  $('#offline').hidden = false;
  do await new Promise((wake) => setTimeout(wake, 1000));
  while (!(await fetch('../health').catch(() => null))?.ok);
  $('#offline').hidden = true;
}

// Drawing

const paragraph = (className, textContent) => Object.assign(document.createElement('p'), { className, textContent }).outerHTML;

const drawn = {};
function redraw(selector, html) {
  if (drawn[selector] == html) return false;
  $(selector).innerHTML = drawn[selector] = html;
  return true;
}

function draw() {
  if (sending && !sending.isWanted()) sending.stop.abort();
  drawFiles();
  redraw('#panels', visit.panels);
  const errors = visit.errors.map((message) => paragraph('', `Error: ${message}`));
  const isNew = [redraw('#conversation', [...conversation()].join('')), redraw('#errors', errors.join(''))];
  // The latest answer or error is just above the form.
  const hasText = errors.length || $('#conversation').firstChild;
  const isLabelling = document.activeElement.matches('#uploads input');
  if (isNew.includes(true) && hasText && !isLabelling) form.scrollIntoView({ block: 'nearest' });
  $('#examples').hidden = visit.files.length > 0 && !visit.isExample;
  save();
}

// Each file keeps its node, so that typing in it is not interrupted. New files only come last.
function drawFiles() {
  const list = $('#uploads');
  for (const item of [...list.children]) if (!visit.files.includes(item.file)) item.remove();
  visit.files.forEach((file, index) => {
    const item = list.children[index] ?? list.appendChild($('#upload').content.firstElementChild.cloneNode(true));
    Object.assign(item, { file, ariaBusy: String(!file.token) });
    if (file.thumbnail) item.querySelector('img').src = file.thumbnail;
    item.querySelector('.name').textContent = `${index + 1}. ${file.name}`;
    item.querySelector('button').ariaLabel = `Remove ${file.name}`;
    for (const box of item.querySelectorAll('input')) {
      Object.assign(box, { value: file[box.name], ariaLabel: `The ${box.name} of ${file.name}` });
    }
  });
}

function* conversation() {
  let subject;
  for (const turn of visit.turns) {
    if (turn.subject != subject) yield turn.frames;
    subject = turn.subject;
    yield* [paragraph('question', turn.question), turn.reply];
  }
  if (subject && subject != subjectOf(visit.files) && !visit.waiting.length) {
    yield paragraph('note', 'The files have changed, so the next question starts a new conversation.');
  }
  for (const [index, { typed, files }] of visit.waiting.entries()) {
    const status = index ? 'Queued' : files.every((file) => file.token) ? 'Answering…' : 'Waiting for the upload…';
    yield* [paragraph('question', typed.question), paragraph('reply note', status)];
  }
}

// The tab's storage keeps a visit through a reload, as when a restarted server asks for the key.

function save() {
  const typed = Object.fromEntries(new FormData(form));
  const { removed, isExample, turns } = visit;
  const kept = { files: visit.files.filter((file) => file.token), removed, isExample, turns };
  try {
    sessionStorage.setItem(STORED, JSON.stringify([kept, (!typed.question && visit.waiting[0]?.typed) || typed]));
  } catch {
    sessionStorage.removeItem(STORED); // it is full, and an older copy would mislead
  }
}

const [kept, typed] = JSON.parse(sessionStorage.getItem(STORED)) ?? [{}, {}];
for (const [name, text] of Object.entries(typed)) form[name].value = text;
startAgain(kept);

// Actions

// The whole window takes a drop, since the browser would leave the page to show the file.
for (const type of ['dragover', 'drop']) {
  addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes('Files')) return;
    event.preventDefault();
    if (type == 'drop') addFiles([...event.dataTransfer.files]);
  });
}
zone.onchange = ({ target }) => {
  addFiles([...target.files]);
  target.value = '';
};
$('#examples').onclick = ({ target }) => {
  const example = target.closest('button');
  if (!example) return;
  const png = Uint8Array.from(atob(example.querySelector('img').src.split(',')[1]), (byte) => byte.charCodeAt(0));
  addFiles([new File([png], 'toy-scene.png')], true);
  ask(example.dataset.question, example.dataset.choices);
};
$('#uploads').onclick = ({ target }) => target.matches('button') && removeFiles((file) => file == target.parentNode.file);
$('#uploads').oninput = ({ target }) => {
  target.parentNode.file[target.name] = target.value;
  draw();
};
form.oninput = save;
form.onsubmit = (event) => {
  event.preventDefault();
  const [question, choices] = [form.question.value, form.choices.value];
  if (question.trim()) form.question.value = form.choices.value = '';
  ask(question, choices);
};
$('#new-chat').onclick = () => startAgain({ files: visit.files, removed: visit.removed, isExample: visit.isExample });
$('#start-again').onclick = () => {
  form.reset();
  startAgain();
};
