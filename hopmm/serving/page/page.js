// Runs once the page has loaded. It restores the visit, and makes up for two gaps in Gradio.
(...blankVisit) => {
  // A restarted server has forgotten who signed in. Reloading shows the login form.
  const { fetch } = window;
  window.fetch = async (...request) => {
    const response = await fetch(...request);
    if (response.status == 401) location.reload();
    return response;
  };

  // Files wait here while an answer runs, and while the drop zone uploads and would ignore them.
  const zone = document.getElementById('drop-zone');
  let held = new DataTransfer();
  const hold = (event) => {
    if (event.detail == 'released') return;
    event.preventDefault();
    event.stopPropagation();
    for (const file of (event.dataTransfer ?? event.target).files) held.items.add(file);
    event.target.dispatchEvent(new DragEvent('dragleave', { bubbles: true }));
  };
  for (const type of ['drop', 'change']) zone.addEventListener(type, hold, { capture: true });
  zone.addEventListener('dragover', (event) => event.preventDefault());
  setInterval(() => {
    const input = zone.querySelector('button:not(.icon-button) > input[type=file]');
    const isBusy = document.querySelector('#ask:disabled, #drop-zone .file-preview');
    if (input && held.files.length && !isBusy) {
      [input.files, held] = [held.files, new DataTransfer()];
      input.dispatchEvent(new CustomEvent('change', { bubbles: true, detail: 'released' }));
    }
    zone.toggleAttribute('data-holding', held.files.length > 0);
  }, 100);

  return JSON.parse(sessionStorage.getItem('hopmm')) ?? blankVisit;
}
