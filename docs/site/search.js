// The search reads a leading dash as "without", and the pages write "fine-tune" with a hyphen.
// The theme has no hook for its queries, so they are rewritten on their way to its worker.
const { postMessage } = Worker.prototype;
Worker.prototype.postMessage = function (message, ...rest) {
  if (typeof message?.data == 'string') {
    message = { ...message, data: message.data.replace(/(^|\s)-+/g, '$1').replace(/finetun/gi, 'fine-tun') };
  }
  postMessage.call(this, message, ...rest);
};
